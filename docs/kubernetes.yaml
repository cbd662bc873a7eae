# `hcedge serve` on Kubernetes, with a read-only root. Name your own image and bundle, and create the token first:
#   kubectl create secret generic hcedge --from-literal=token="$(openssl rand -hex 16)"
apiVersion: apps/v1
kind: Deployment
metadata: {name: hcedge}
spec:
  replicas: 2
  selector: {matchLabels: {app: hcedge}}
  template:
    metadata: {labels: {app: hcedge}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70 # This covers the pause below and --shutdown-seconds.
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: hcedge
          image: registry.example.com/hcedge:latest
          args: ["hf://team/name@revision"] # Or mount a bundle. A private one needs HF_TOKEN.
          env: [{name: HCEDGE_TOKEN, valueFrom: {secretKeyRef: {name: hcedge, key: token}}}]
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {cpu: "2", memory: 2Gi}, limits: {cpu: "2", memory: 3Gi}} # The limit sets the threads.
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: tmp, mountPath: /tmp}] # It holds the download and the weights' copy.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, failureThreshold: 6}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}} # Requests still arrive until the Service drops the pod.
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: hcedge}
spec:
  selector: {app: hcedge}
  ports: [{name: http, port: 8000, targetPort: http}]
