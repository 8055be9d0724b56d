import shutil

import pytest

from tests.kubernetes.deploy.node import Node


@pytest.fixture(scope="session")
def kubeadm_pki(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("certificates"))
    node.kubeadm("init", "phase", "certs", "all")
    return node.pki


@pytest.fixture
def node(tmp_path, kubeadm_pki):
    """A stacked control-plane node with its certificates, and no manifest yet."""
    node = Node(tmp_path)
    shutil.copytree(kubeadm_pki, node.pki)
    return node
