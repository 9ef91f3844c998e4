# Shardline on AWS: a small head that serves, and GPU workers that Ray's autoscaler adds. From the checkout's root:
#   pip install boto3 && config/cluster/prepare.sh && ray up config/cluster/aws.yaml
# This starts instances that cost money until `ray down`. Only SSH is open from outside the cluster.
cluster_name: shardline
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and copies it to every node

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps stages off the head
    node_config:
      InstanceType: m7i.xlarge
      # Replace it with the id, in your region, of an Ubuntu 24.04 image with NVIDIA's driver 580 or later.
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {}  # read from the instance type
    node_config:
      InstanceType: g6.2xlarge  # one L4
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/.shardline/rollout.yaml: config/examples/autoscale.yaml  # what to serve
  ~/.shardline/wheel: dist/cluster
  ~/.shardline/node.sh: config/cluster/node.sh
  ~/.shardline/cluster.env: ~/.shardline/cluster.env

setup_commands:
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -qq python3-venv
head_setup_commands:
  - bash ~/.shardline/node.sh install boto3
worker_setup_commands:
  - bash ~/.shardline/node.sh install

head_start_ray_commands:
  - bash ~/.shardline/node.sh head
worker_start_ray_commands:
  - bash ~/.shardline/node.sh worker
