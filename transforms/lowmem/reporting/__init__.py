"""Record a training run in its stats file, TensorBoard, MLflow and a report, and draw masks over scans."""
