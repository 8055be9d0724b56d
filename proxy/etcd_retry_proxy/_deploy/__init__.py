"""Generates the files that put the proxy beside kube-apiserver."""
