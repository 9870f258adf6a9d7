# One pod for each GPU, running your program. Build your image from the Dockerfile's `pytorch` target.
worker:
  replicas: 8
  gpu: true
  image: reknit:0.1.0-pytorch
  command: [python, /usr/share/reknit/examples/transformer.py, /usr/share/reknit/sample.txt]
  resources:
    requests: { cpu: "4", memory: 16Gi }

checkpoints:
  enabled: true
