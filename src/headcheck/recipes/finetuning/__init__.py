"""The reference at work: a pretrained backbone becomes a text classifier."""
