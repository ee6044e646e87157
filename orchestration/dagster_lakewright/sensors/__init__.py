"""There is one sensor for each concern, whatever the number of tables, and each keeps to a time budget."""

from datetime import timedelta
from functools import partial

import dagster as dg

# Dagster gives up on a tick at 60 seconds, and loses its cursor.
BUDGET = timedelta(seconds=20)

enabled_sensor = partial(dg.sensor, default_status=dg.DefaultSensorStatus.RUNNING)
