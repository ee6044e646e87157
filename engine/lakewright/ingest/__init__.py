"""From sources into tables: files, their decoding, transforms and the batch loop."""
