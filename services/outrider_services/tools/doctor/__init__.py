"""`outrider doctor`: whether a draft suits a target and some prompts, before anything is served."""
