"""Files on a disk or in a bucket: paths, retries, and the logs and records that several parts read."""
