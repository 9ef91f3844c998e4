apiVersion: v2
name: shardline
description: A Shardline inference cluster on KubeRay
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.28.0-0"
