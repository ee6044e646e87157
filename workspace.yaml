# Loads the project file that LAKEWRIGHT_PROJECT names: ./lakewright.yaml by default.
load_from:
  - python_module:
      module_name: dagster_lakewright.workspace
      location_name: lakewright
