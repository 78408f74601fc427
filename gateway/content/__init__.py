"""Request bodies and response parsers, one file for each format. Everything here is a pure function."""
