"""This package keeps tables on S3, or on any store that speaks its protocol and enforces conditional writes."""
