import os

from hypothesis import settings

# Nothing under test may call out: set before Dagster or an AWS client is imported.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
