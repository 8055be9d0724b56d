"""Which of the node's files the sidecar may see, and whether it will be able to use them."""

import ipaddress
import stat
from collections.abc import Collection
from pathlib import Path

from cryptography import x509

from etcd_retry_proxy._deploy import DeployError
from etcd_retry_proxy._deploy.manifest import User


def check_readable(file: Path, user: User) -> None:
    """kube-apiserver, as root, reads anyone's files. The sidecar drops the capability that allows that."""
    try:
        status = file.stat()
    except OSError as error:
        raise DeployError(
            f"cannot find {file}: {error.strerror}; run this on the node itself, "
            "and if you run it from the image, mount that folder"
        ) from error
    if not stat.S_ISREG(status.st_mode):
        raise DeployError(f"{file} is not a file")
    if not _may(user, file, stat.S_IROTH):
        raise DeployError(
            f"the sidecar runs as user {user.uid} with no capabilities and could not read {file} "
            f"(owner {status.st_uid}, mode {stat.S_IMODE(status.st_mode):04o}); change the file's owner"
        )


def folders_to_mount(files: Collection[Path], user: User) -> list[Path]:
    """The folders of `files`, provided that they are enough and that they hold no other private key."""
    parents = {file.parent for file in files}
    folders = sorted(folder for folder in parents if parents.isdisjoint(folder.parents))
    own = {file.resolve() for file in files}
    for file in files:
        if not any(file.resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise DeployError(f"--mount-folders would not reach {file.resolve()}, where {file} points")
        if not _may(user, file.parent, stat.S_IXOTH):
            raise DeployError(f"user {user.uid} could not enter {file.parent}; change the folder's owner")
    for folder in folders:
        for other in sorted(folder.rglob("*")):
            if other.is_file() and other.resolve() not in own and b"PRIVATE KEY-----" in _read(other):
                raise DeployError(
                    f"--mount-folders would show the sidecar {other}, a private key that it does not need; "
                    "keep etcd's client files in a folder of their own"
                )
    return folders


def common_name(file: Path) -> str | None:
    names = _certificate(file).subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else None


def check_serves(file: Path, host: str) -> None:
    """Otherwise kube-apiserver would reject the sidecar, and never start."""
    for extension in _certificate(file).extensions:
        names = extension.value
        if (
            isinstance(names, x509.SubjectAlternativeName)
            and x509.IPAddress(ipaddress.ip_address(host)) in names
        ):
            return
    raise DeployError(f"{file} is not valid for {host}, the address that kube-apiserver will dial")


def _may(user: User, path: Path, others_bit: int) -> bool:
    status = path.stat()
    shift = 6 if status.st_uid == user.uid else 3 if status.st_gid in (user.gid, *user.groups) else 0
    return bool(status.st_mode & others_bit << shift)


def _certificate(file: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(_read(file))
    except ValueError as error:
        raise DeployError(f"{file} holds no PEM certificate") from error


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise DeployError(f"cannot read {file}: {error.strerror}") from error
