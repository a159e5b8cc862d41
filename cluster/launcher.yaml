# A cluster on AWS with spot workers, for Ray's cluster launcher. From the repository's root:
#
#   pip wheel --no-deps --wheel-dir dist .
#   ray up cluster/launcher.yaml
#   ray dashboard cluster/launcher.yaml     # a tunnel to the head; leave it running
#   distampi submit CONFIG --address http://127.0.0.1:8265 --out s3://my-bucket/run
#   ray down cluster/launcher.yaml
#
# First make the instance profile `distampi`. Its role needs the bucket and, for the autoscaler,
# EC2, iam:PassRole and ssm:GetParameters.
cluster_name: distampi
max_workers: 4

# `ray up` copies this machine's token to the nodes.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head's cores are for the coordinator
    node_config:
      InstanceType: m7i.xlarge
      # Ubuntu 24.04. Ray's own choice is too old for pyarrow's wheels.
      ImageId: &image
        resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
      IamInstanceProfile: &profile {Name: distampi}
  worker:
    # The autoscaler replaces the nodes that are taken back, and the run takes the new ones on.
    min_workers: 4
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
      InstanceMarketOptions:
        MarketType: spot

file_mounts:
  ~/wheels: ./dist

# Every node needs the same Ray and the same Python, to the patch.
setup_commands:
  - test -d ~/env || (sudo apt-get update -q && sudo apt-get install -yq python3-venv)
  - test -d ~/env || python3 -m venv ~/env
  - ~/env/bin/pip install -q "ray[default]==2.61.0" boto3 ~/wheels/distampi-*.whl
  - grep -q 'HOME/env/bin' ~/.bashrc || sed -i '1i export PATH="$HOME/env/bin:$PATH"' ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379" --disable-usage-stats
