"""The images and audio in a sample of a multimodal model: their tensors, and the tokens that stand for them."""
