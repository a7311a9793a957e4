"""How the model and its gradients are spread over processes."""
