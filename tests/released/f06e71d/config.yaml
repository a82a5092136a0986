version: 1
served-model-name: café
max_num_seqs: 3
max-model-len: 256
dtype: float
seed: null
enforce-eager: true
api-key:
  - made-up-flag
api-keys-file: keys.toml
allowed-origins: ["http://localhost:3000"]
