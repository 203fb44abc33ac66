# Gives the gateway the keys file STEEPLE_KEYS as a secret. Add it to compose.yaml: see docs/deployment.md.
services:
  gateway:
    environment:
      STEEPLE_KEYS: /run/secrets/keys
    secrets: [keys]
    # A secret keeps the owner and mode that it has on the host, so the image's user reads it through its group.
    group_add: ["${KEYS_GROUP_ID:-0}"]

secrets:
  keys:
    file: ${STEEPLE_KEYS:?set it to the path of the keys file}
