"""Weights & Biases and MLflow. Their libraries run only in a process of their own, which reads the run's folder."""
