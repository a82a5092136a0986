# A config file as users store it. Every later release must read it the same way, so this file is never edited.
version: 1
model: owner/model
revision: 0123456789012345678901234567890123456789
served-model-name: café
host: 0.0.0.0
port: 8080
max_num_seqs: 16
max-model-len: 4K
gpu-memory-utilization: 0.85
dtype: half
seed: null
enforce-eager: true
no-enable-prefix-caching: true
enable-auto-tool-choice: false
api-key:
  - made-up-one
  - made-up-two
allowed-origins: ["http://localhost:3000"]
chat-template: |
  {% for message in messages %}
  {{ message.content }}{% endfor %}
