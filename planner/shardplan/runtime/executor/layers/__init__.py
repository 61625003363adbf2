"""One micro-batch in one chunk: its Layers forward, what autograd keeps of them, and their backward."""
