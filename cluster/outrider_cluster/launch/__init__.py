"""The two ways in which `outrider serve` starts: on a private local Ray, or on a running cluster."""
