"""Files on a disk or on S3 are a transport."""
