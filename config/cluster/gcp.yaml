# Shardline on GCP: a small head that serves, and GPU workers that Ray's autoscaler adds. From the checkout's root:
#   pip install google-api-python-client cryptography && config/cluster/prepare.sh && ray up config/cluster/gcp.yaml
# This starts instances that cost money until `ray down`. It opens no port in your firewall.
cluster_name: shardline
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: REPLACE-ME
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and copies it to every node

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps stages off the head
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # Replace it with an Ubuntu 24.04 image with NVIDIA's driver 580 or later.
            sourceImage: projects/REPLACE-ME/global/images/family/REPLACE-ME
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8  # one L4
      disks: *disks
      scheduling:
        - onHostMaintenance: TERMINATE

file_mounts:
  ~/.shardline/rollout.yaml: config/examples/autoscale.yaml  # what to serve
  ~/.shardline/wheel: dist/cluster
  ~/.shardline/node.sh: config/cluster/node.sh
  ~/.shardline/cluster.env: ~/.shardline/cluster.env

setup_commands:
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -qq python3-venv
head_setup_commands:
  - bash ~/.shardline/node.sh install google-api-python-client cryptography
worker_setup_commands:
  - bash ~/.shardline/node.sh install

head_start_ray_commands:
  - bash ~/.shardline/node.sh head
worker_start_ray_commands:
  - bash ~/.shardline/node.sh worker
