apiVersion: v2
name: reknit
description: An elastic training job that goes on while its workers die, leave and join
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
