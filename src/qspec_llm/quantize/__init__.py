"""Turns an unquantized model into a checkpoint.

These ideas were tried on SmolLM2-135M, judged by KL on unseen text, and left out:

- Compensating across outputs too is worse, since the text is too short to estimate that Hessian.
- Keeping only the Hessian's largest eigenvectors is no better than raising its diagonal.
- 8 bits for a matrix's largest 64 inputs gain less for each byte than zero points.
- Larger Hadamard blocks, more grids without --gptq, and weighting tokens or outputs by their effect
  on the logits gain nothing.
"""
