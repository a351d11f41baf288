"""The properties of the `encoder` assignment."""
