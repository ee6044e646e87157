root: ./lake

tables:
  flights:
    type: merge_on_read
    key: [time_hour, carrier, flight]     # with no ordering column, the later commit wins
    partition_by: month
    initial_load:                         # the timetable: every flight, before any has left
      files: flights.csv
      transform: |
        SELECT * REPLACE (NULL AS dep_time, NULL AS dep_delay, NULL AS arr_time, NULL AS arr_delay, NULL AS air_time)
        FROM source
      null_values: [NA]                   # also in text columns: some flights have no tail number
    sources:
      actuals:                            # what happened
        files: flights.csv
        null_values: [NA]

windows:
  nightly: {cron: "0 0 * * *", duration: 1h, services: [compact]}
