"""One short adapter for each model family. A module in this folder is found by itself: it defines a `Family`."""
