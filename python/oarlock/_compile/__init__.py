"""`oarlock compile`: a workflow's graph, and what Kubeflow runs."""
