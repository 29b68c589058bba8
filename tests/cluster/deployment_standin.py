"""Stands in for the Deployment controller. A service has one pod, whatever its replicas.

The API server gives Services loopback addresses, and a pod that runs listens on its Service's.
"""

from tests.cluster.standin import Standin


class DeploymentStandin(Standin):
    plural, label = "deployments", "modelyard/service"
    engine, downloader = "engine", "downloader"

    def set_status(self, name, *, ready, generation=None, **_):
        status = {"replicas": int(ready), "readyReplicas": int(ready)}
        status |= {"observedGeneration": generation} if generation else {}
        path, kind = f"deployments/{name}/status", "application/merge-patch+json"
        answer = self._plane.send("PATCH", self._namespace, path, {"status": status}, kind)
        assert answer.status_code in (200, 404), answer.text

    def _converge(self, service, pods):
        metadata, template = service["metadata"], service["spec"]["template"]
        if metadata.get("labels", {}).get(self.label) != metadata["name"]:
            return []
        name, generation = metadata["name"], metadata["generation"]
        pod = f"{name}-{metadata['uid'][:5]}-{metadata['annotations']['modelyard/revision']}"
        if not service["spec"]["replicas"]:
            if self.stops and service["status"].get("observedGeneration") != generation:
                self.set_status(name, ready=False, generation=generation)
            return [] if self.stops else [pod]
        if pod not in pods:
            self._ready.discard(pod)
            self.set_status(name, ready=False, generation=generation)
            self._make_pod(pod, template["metadata"], template["spec"])
        elif pod not in self._ready:
            if self.starts_pods and self._is_up(name, pod, template["spec"]):
                self._ready.add(pod)
                self.set_container(name, {"running": {}}, ready=True)
                self.set_status(name, ready=True, generation=generation)
        elif service["status"].get("observedGeneration") != generation:
            self.set_status(name, ready=True, generation=generation)
        return [pod]

    def _is_up(self, name, pod, spec):
        if self.s3 is None:
            return True
        front = self._items("services").get(name, {}).get("spec")
        return front and self._answers(pod, spec, front["clusterIP"], front["ports"][0]["port"])
