package org.apache.hudi.aws.transaction.lock;

import java.net.URI;
import java.util.Properties;
import org.apache.hudi.client.transaction.lock.StorageLockClient;
import org.apache.hudi.client.transaction.lock.models.LockGetResult;
import org.apache.hudi.client.transaction.lock.models.LockUpsertResult;
import org.apache.hudi.client.transaction.lock.models.StorageLockData;
import org.apache.hudi.client.transaction.lock.models.StorageLockFile;
import org.apache.hudi.common.util.Option;
import org.apache.hudi.common.util.collection.Pair;
import software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider;
import software.amazon.awssdk.core.sync.RequestBody;
import software.amazon.awssdk.regions.Region;
import software.amazon.awssdk.services.s3.S3Client;
import software.amazon.awssdk.services.s3.model.NoSuchKeyException;
import software.amazon.awssdk.services.s3.model.S3Exception;

/**
 * Stands in for the class of this name in hudi-aws, which the Spark bundle lacks. It only carries bytes: the lock's
 * rules and its file's parser are Hudi's own.
 */
public class S3StorageLockClient implements StorageLockClient {
  private final S3Client s3 = S3Client.builder()
      .endpointOverride(URI.create(System.getenv("AWS_ENDPOINT_URL")))
      .credentialsProvider(EnvironmentVariableCredentialsProvider.create())
      .region(Region.US_EAST_1)
      .forcePathStyle(true)
      .build();
  private final String bucket;
  private final String key;

  public S3StorageLockClient(String owner, String lockFile, Properties unused) {
    bucket = URI.create(lockFile).getAuthority();
    key = URI.create(lockFile).getPath().substring(1);
  }

  @Override
  public Pair<LockGetResult, Option<StorageLockFile>> readCurrentLockFile() {
    try {
      var stored = s3.getObjectAsBytes(get -> get.bucket(bucket).key(key));
      var file = StorageLockFile.createFromStream(stored.asInputStream(), stored.response().eTag());
      if (!file.isExpired()) {
        System.err.println("Found the lock held by " + file.getOwner()); // the tests wait for this
      }
      return Pair.of(LockGetResult.SUCCESS, Option.of(file));
    } catch (NoSuchKeyException absent) {
      return Pair.of(LockGetResult.NOT_EXISTS, Option.empty());
    }
  }

  @Override
  public Pair<LockUpsertResult, Option<StorageLockFile>> tryUpsertLockFile(
      StorageLockData data, Option<StorageLockFile> previous) {
    String condition = previous.isPresent() ? "If-Match" : "If-None-Match";
    String version = previous.isPresent() ? previous.get().getVersionId() : "*";
    try {
      var written = s3.putObject(
          put -> put.bucket(bucket).key(key).overrideConfiguration(request -> request.putHeader(condition, version)),
          RequestBody.fromBytes(StorageLockFile.toByteArray(data)));
      return Pair.of(LockUpsertResult.SUCCESS, Option.of(new StorageLockFile(data, written.eTag())));
    } catch (S3Exception refusal) {
      boolean lost = refusal.statusCode() == 412;
      return Pair.of(lost ? LockUpsertResult.ACQUIRED_BY_OTHERS : LockUpsertResult.UNKNOWN_ERROR, Option.empty());
    }
  }

  /** This and the next serve the lock's audit, which is off. */
  @Override
  public Option<String> readObject(String path, boolean checkExistsFirst) {
    return Option.empty();
  }

  @Override
  public boolean writeObject(String path, String content) {
    return false;
  }

  @Override
  public void close() {
    s3.close();
  }
}
