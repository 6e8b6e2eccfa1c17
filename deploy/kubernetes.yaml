# kubectl create secret generic tierserve --from-literal=api-key=KEY
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierserve
spec:
  replicas: 2
  selector:
    matchLabels: { app: tierserve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: tierserve }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135 # the pause, the drain, and time to exit
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tierserve
          image: tierserve:cpu # as you pushed it to your own registry
          ports:
            - { name: http, containerPort: 8080 }
          env:
            - { name: TIERSERVE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct }
            - { name: TIERSERVE_DRAIN_SECONDS, value: "120" }
            - { name: TIERSERVE_OFFLOAD_SIZE, value: 20GiB }
            - { name: TIERSERVE_PUBLIC_METRICS, value: "true" }
            - name: TIERSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: tierserve, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: tierserve, key: hf-token, optional: true }
          # The server takes its threads and its memory budget from these limits.
          # For a GPU, use the cuda image and add nvidia.com/gpu: 1.
          resources:
            limits: { cpu: "4", memory: 4Gi }
          # /live is 200 from the first seconds, so no download or load is ever too slow for the probes.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Until the Service has stopped sending requests here, which the drain would refuse.
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # On disk, since weights are paged from here. A persistent volume would spare each new pod its download.
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: tierserve
spec:
  selector: { app: tierserve }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tierserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: tierserve }
