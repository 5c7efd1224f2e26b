# The probes of `fulmen serve --host 0.0.0.0`, as a patch for a Deployment whose container is named fulmen.
# It has not run on a cluster. docs/clusters.md explains the choices.
# usage: kubectl patch deployment fulmen --patch-file configs/cluster/kubernetes-probes.yaml
spec:
  template:
    spec:
      # The 10 s of preStop, the server's 30 s for the requests that it holds, and a margin.
      terminationGracePeriodSeconds: 45
      containers:
        - name: fulmen
          # Allows half an hour for a download and the warm-up.
          startupProbe:
            httpGet: {path: /health, port: 8741}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: 8741}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: "/health?live=1", port: 8741}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # SIGTERM closes the port at once, so the Service must first stop sending requests to it.
            preStop:
              exec:
                command: [sleep, "10"]
