"""One short adapter for each model family. Any module here that defines a `Family` is registered automatically."""
