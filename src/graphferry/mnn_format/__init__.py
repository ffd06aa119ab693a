"""The .mnn file format, which the reader and the writer share."""
