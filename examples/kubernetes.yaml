# A job on two nodes under `commlens run`, and `commlens watch` beside it for Prometheus.
# Put in your own image, which has commlens and has run `commlens build`, and your own script.
#
#   kubectl apply -f examples/kubernetes.yaml
#   kubectl exec deploy/train-watch -- commlens report /records/train
#   kubectl exec deploy/train-watch -- commlens check /records/train --hosts
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: records}
spec:
  accessModes: [ReadWriteMany] # every pod writes to it, and its records outlive it
  resources: {requests: {storage: 10Gi}}
---
# It gives each pod the name at which the others reach it.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # failed pods, so three restarts of both
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image
          # Set --stuck-after above your longest checkpoint or evaluation.
          command: [commlens, run, -o, /records/train, --on-hang=kill, --stuck-after=900, --]
          args:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --nproc-per-node=8
            - train.py
          env:
            # A pod's host name is its own. With this, findings name a host as pod@node.
            - name: COMMLENS_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts:
            - {name: records, mountPath: /records}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: records, persistentVolumeClaim: {claimName: records}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: train-watch}
spec:
  selector: {matchLabels: {app: train-watch}}
  template:
    metadata:
      labels: {app: train-watch}
      # Where the scrape adds a `node` label of its own, commlens's is `exported_node`.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      containers:
        - name: watch
          image: your-image
          command: [commlens, watch, /records/train, "--listen=$(POD_IP):9400"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports: [{name: metrics, containerPort: 9400}]
          volumeMounts: [{name: records, mountPath: /records, readOnly: true}]
      volumes:
        - {name: records, persistentVolumeClaim: {claimName: records}}
