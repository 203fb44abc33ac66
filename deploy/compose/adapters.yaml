# Lets the workers load LoRA adapters from the folder STEEPLE_LORA_DIR. Add it to compose.yaml: see docs/deployment.md.
services:
  worker: &adapters
    environment:
      STEEPLE_LORA_DIR: /adapters
    volumes:
      - type: bind
        source: ${STEEPLE_LORA_DIR:?set it to the folder of adapters}
        target: /adapters
        read_only: true
        bind: {create_host_path: false}
  worker-cuda: *adapters
  worker-multi-gpu: *adapters
  worker-prefill: *adapters
  worker-decode: *adapters
