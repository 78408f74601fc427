"""A real Kubernetes API server with its etcd, on loopback. It has no nodes and no controllers."""

import ssl
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import trustme

from tests.support.keyrings import rsa_pem
from tests.support.outside import program
from tests.support.ports import eventually, free_ports
from tests.support.servers import answers, background

ISSUER = "https://cluster.example"
ADMIN_TOKEN = "cluster-admin-token"


@dataclass
class Cluster:
    url: str
    ca_file: Path
    admin: httpx.Client

    def service_account_token(self, namespace, name, audience=None):
        """Creates the namespace and the account if need be."""
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.admin.post("/api/v1/namespaces", json={"metadata": {"name": namespace}})
        self.admin.post(accounts, json={"metadata": {"name": name}})
        spec = {"audiences": [audience] if audience else []}
        answer = self.admin.post(f"{accounts}/{name}/token", json={"spec": spec})
        return answer.raise_for_status().json()["status"]["token"]


@contextmanager
def running_cluster(folder):
    api_port, client_port, peer_port = free_ports(3)
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "accounts.key").write_text(rsa_pem())
    (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,1,system:masters\n")
    etcd = [
        program("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--unsafe-no-fsync",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api_port}",
        f"--tls-cert-file={folder}/server.pem",
        f"--tls-private-key-file={folder}/server.pem",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={ISSUER}",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    url = f"https://127.0.0.1:{api_port}"
    with ExitStack() as stack:
        stack.enter_context(background(etcd, folder / "etcd.log"))
        stack.enter_context(background(api_server, folder / "kube-apiserver.log"))
        admin = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {ADMIN_TOKEN}"},
            verify=ssl.create_default_context(cafile=folder / "ca.pem"),
            trust_env=False,
            timeout=30,
        )
        stack.enter_context(admin)
        eventually(lambda: answers(admin, "/readyz"), seconds=90)
        yield Cluster(url, folder / "ca.pem", admin)
