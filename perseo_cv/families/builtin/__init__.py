"""The built-in families, one module each. Functions named after a field of `Family` implement that field."""
