"""Acting with a trained model: the policy, its CUDA graphs, the server and its client, and replay."""
