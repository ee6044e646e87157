import java.util.Base64;
import java.util.List;
import java.util.Map;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;

/** Stands in for MSK: a token must be a signed URL that asks, with one known key, to connect in one region. */
public class IamTokens implements AuthenticateCallbackHandler {
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback check) {
                String url = new String(Base64.getUrlDecoder().decode(check.tokenValue()));
                String expected = "https://kafka\\.eu-north-1\\.amazonaws\\.com/\\?Action=kafka-cluster%3AConnect"
                    + ".*X-Amz-Credential=known%2F.*X-Amz-Signature=\\w{64}.*";
                long now = System.currentTimeMillis();
                if (url.matches(expected)) {
                    check.token(new BasicOAuthBearerToken(check.tokenValue(), java.util.Set.of(), now + 900_000, "known", now));
                } else {
                    check.error("access_denied", null, null);
                }
            }
        }
    }
}
