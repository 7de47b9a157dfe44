"""What the commands other than `outrider serve` do. The cluster package parses their options."""
