"""Sets up a clone: its virtual environment, and the programs that the tests use."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
