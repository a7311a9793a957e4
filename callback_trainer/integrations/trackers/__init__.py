"""Sending the log to TensorBoard, wandb, mlflow and the like."""
