"""Vision and audio towers: their rows, which count images or patches, are given to the samples that read them."""
