"""The launcher that runs the service's jobs in Kubernetes pods, and the client that it shares with the operator."""
