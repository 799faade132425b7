"""What a run shows of itself: TensorBoard, MLflow and the report."""
