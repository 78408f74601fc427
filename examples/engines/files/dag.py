"""An Airflow DAG that pays an invoice in a pod with the sidecar. It needs pod.yaml beside it."""

from pathlib import Path

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG, Param

with DAG("pay_invoice", schedule=None, params={"invoice": Param(type="string")}) as dag:
    pay = KubernetesPodOperator(
        task_id="pay",
        pod_template_file=str(Path(__file__).with_name("pod.yaml")),
        env_vars={"INVOICE": "{{ params.invoice }}"},
        # Airflow retries any failure, whatever the exit code, and `default_task_retries` may have it do so.
        retries=0,
        # Deleting the pod deletes the audit log, perhaps before it is shipped.
        on_finish_action="keep_pod",
    )
