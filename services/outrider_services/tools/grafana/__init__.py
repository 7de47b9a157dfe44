"""`outrider dashboards`, and the dashboards that it installs."""
