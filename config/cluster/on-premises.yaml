# Shardline on machines that you reach over SSH. Set the addresses and the user, then from the checkout's root:
#   config/cluster/prepare.sh && ray up config/cluster/on-premises.yaml
# Each machine needs sshd on port 22, rsync, and the same version of Python (3.11 or later, with venv).
cluster_name: shardline

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/shardline  # copied to the head, which sets up the workers: use a key made for this

auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and copies it to every node

file_mounts:
  ~/.shardline/rollout.yaml: config/examples/two-stages.yaml  # what to serve
  ~/.shardline/wheel: dist/cluster
  ~/.shardline/node.sh: config/cluster/node.sh
  ~/.shardline/cluster.env: ~/.shardline/cluster.env

setup_commands:
  - bash ~/.shardline/node.sh install

head_start_ray_commands:
  - bash ~/.shardline/node.sh head
worker_start_ray_commands:
  - bash ~/.shardline/node.sh worker
