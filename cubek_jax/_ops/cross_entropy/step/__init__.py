"""A *step* is a cross-entropy and its gradient in one call, which takes three matmuls and not four.

For each chunk of tokens, the forward kernel keeps its exponentials. One pass over them makes the
logits' gradient, which two matmuls turn into dx and add to dw. That needs a token's cotangents
before later tokens' losses are known, so `_rewrite/absorb/cross_entropy.py` checks for that.
"""
