"""These sources read files on a disk or on S3."""
